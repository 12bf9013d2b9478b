"""What a run keeps on disk, and reading what other programs have kept."""
