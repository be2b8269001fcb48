"""What nodewise asks of a batch scheduler."""
