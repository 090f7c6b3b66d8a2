"""The commands that work on stored tables and on samples. docs/commands.md is their manual."""
