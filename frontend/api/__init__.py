"""The JSON APIs. They need no web server, so `http` and `batch` share them."""
