"""The savers and the hook that users hold."""
