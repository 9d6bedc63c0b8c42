"""The steps that make data: new texts, new samples and changed images."""
