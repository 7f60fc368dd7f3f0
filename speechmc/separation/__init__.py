"""The second pass of `separate`: planning the tracks of a recording, and filtering its overlapped speech."""
