"""Has Keras's own methods treat a table as a weight. All pass straight through for other models."""

from __future__ import annotations

import functools
from typing import Any

from mxrec.compat.keras import models, versions
from mxrec.embedding.table.table import ON_NEW_TABLE
from mxrec.keras import casts, config, edits, export, files, reports, weight
from mxrec.keras.holder import TableHolder, has_tables, hidden_in, holders_in, kept_by


def install() -> None:
    # These two cannot wait for the first table, which may be made within `load_model` or `build`.
    models.wrap_copying(config.as_one_copy)
    models.wrap_first_calls(export.note_inputs, _takes_ids)
    ON_NEW_TABLE["eager"].append(_install_the_rest)


@functools.lru_cache(maxsize=None)
def _install_the_rest() -> None:
    models.wrap_input_casts(casts.check_input)
    models.leave_batch_size_open(has_tables)
    models.wrap_loops(casts.raise_as_eagerly)
    models.wrap_weights(_get_weights, _set_weights)
    models.wrap_files(files.save_beside, _load_weights)
    models.wrap_legacy_h5(files.refuse_legacy_h5)
    models.add_to_saves(lambda layer: kept_by(layer).items(), hidden_in)
    models.wrap_export(export.in_place_of_keras)
    models.wrap_summary(reports.summary, reports.counted_shape)
    models.wrap_projector(reports.project)


def _takes_ids(layer: Any) -> bool:
    return isinstance(getattr(layer, "rows", None), TableHolder)


def _without_weights(layer: Any) -> list[TableHolder]:
    """The tables that the user's own layers keep have no weight, so their arrays come last."""
    within = set(map(id, versions.sublayers(layer)))
    return [holder for holder in holders_in(layer) if id(holder) not in within]


def _get_weights(wrapped: Any, layer: Any, arguments: Any, keywords: Any) -> Any:
    own = wrapped(*arguments, **keywords)
    return own + [holder.weight.numpy() for holder in _without_weights(layer)]


def _load_weights(wrapped: Any, owner: Any, arguments: Any, keywords: Any) -> Any:
    edits.note_assignment(arguments[0] if arguments else keywords["model"])
    return files.load_by_name(wrapped, owner, arguments, keywords)


def _set_weights(wrapped: Any, layer: Any, arguments: Any, keywords: Any) -> Any:
    """Checks what every table is given before any weight changes."""
    edits.note_assignment(layer)
    tables = {id(holder.weight): holder for holder in holders_in(layer)}
    if not tables:
        return wrapped(*arguments, **keywords)
    given = models.first_argument(arguments, keywords)
    own = models.weights_by_array(layer)
    targets = [*own, *(holder.weight for holder in _without_weights(layer))]
    if len(given) != len(targets):
        raise ValueError(
            f'the layer "{layer.name}" takes {len(targets)} arrays, one of them for each of its '
            f"{len(tables)} tables, as get_weights gives them; got {len(given)}"
        )
    values, assignments = list(given), []
    for index, target in enumerate(targets):
        if id(target) in tables:
            assignments.append(weight.assignment(tables[id(target)], values[index]))
            values[index] = weight.UNCHANGED
    result = wrapped(values[: len(own)])
    for assign in assignments:
        assign()
    return result
