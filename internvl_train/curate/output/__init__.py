"""What a run leaves in its `output_dir`."""
