"""Programs that show how to use the package. The benchmarks use some of them too."""
