"""The ranks of a job, their devices and collectives, and the worker processes of each rank."""
