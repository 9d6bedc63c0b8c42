"""One self-contained HTML file about a config's data and its run."""
