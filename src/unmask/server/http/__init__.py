"""What every request passes through, whatever its protocol."""
