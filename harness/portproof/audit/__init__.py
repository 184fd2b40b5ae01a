"""Running a training script under watch."""
