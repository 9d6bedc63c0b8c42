"""Shows what a config would train on: the figures and tables of `plan`, and the HTML page of `report`."""
