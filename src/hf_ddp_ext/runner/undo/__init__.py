"""Keeping the user's files as they were, whatever a trial writes, renames or removes.

A run's process records each path before it changes it (`recorder.py`). When the path's last writer has ended, an agent
moves what was written into the trial's folder and puts the original back (`restoring.py`). Both work on the list in
`undo_list.py`, which is on disk, so that the next command can finish after a kill.
"""
