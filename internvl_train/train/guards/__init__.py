"""What watches over a run: requests to stop, failures, stalls and memory."""
