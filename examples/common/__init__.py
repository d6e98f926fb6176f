"""What both examples share: reading users' files, and ending on all ranks together when that fails."""
