"""The steps that ask a model. torch and the server's client are imported only when one runs."""
