# The manual as a site: `make docs` builds it into build/site.
site_name: mxrec
site_description: Fixed-size, collision-free embedding tables for TensorFlow
site_dir: build/site
use_directory_urls: false

strict: true
validation:
  links:
    absolute_links: warn
    anchors: warn
    unrecognized_links: warn

# The hooks add the README as index.md, the other files that pages link to, and a page for each
# module that has `__all__`. A page of docs/ that is not listed here joins the guides.
hooks:
  - tools/site/pages.py
  - tools/site/reference.py
  - tools/site/dialects.py
nav:
  - Start:
      - Overview: index.md
      - start.md
  - Guides:
      - keras.md
      - estimator.md
      - feature-columns.md
      - checkpoints.md
      - operating.md
      - serving.md
      - retrieval.md
      - sizing.md
      - monitoring.md
      - distributed.md
      - parameter-servers.md
      - look-ahead.md
      - ascend.md
      - migration.md
  - Reference:
      - api.md
      - keras-reference.md
      - configuration.md
      - commands.md
      - checkpoint-reference.md
      - checkpoint-format.md
      - CHANGELOG.md
  - Design:
      - architecture.md
      - benchmarks.md
      - CONTRIBUTING.md

theme:
  name: material
  font: false # Its fonts would come from the network.
  icon:
    logo: material/table-large
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light mode }
extra_css:
  - site.css

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub and GitLab give to headings, so that one link works everywhere.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      # `embedding_lookup` is one word, also in `mxrec.embedding_lookup(table, ids)`.
      separator: '[\s\-.,:=()\[\]"`/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # The sources are only read, so TensorFlow is not needed.
            extensions: [tools/site/docstrings.py]
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            filters:
              - "!^_"
              # Only Keras, or mxrec itself, calls these.
              - "!^(build|compute_mask|from_config|get_config|check_table|numbers|rule)$"
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_root_heading: true
            show_source: false
