"""Where a study is kept, and how the commands that share it agree."""
