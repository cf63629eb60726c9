"""The frontend's handle on its cores: submit a request, and read its stream of text."""
