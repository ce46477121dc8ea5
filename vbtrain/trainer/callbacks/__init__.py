"""What every Trainer does beside taking steps."""
