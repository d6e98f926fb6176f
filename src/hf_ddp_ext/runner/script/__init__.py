"""Running a script in this process, with the package applied to its arguments and trainers."""
