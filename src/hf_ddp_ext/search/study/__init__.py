"""What is stored: the study, our records in it, and the trials' folders."""
