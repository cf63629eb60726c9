"""Steps of every kind of model, for a real card and for one that is only pretended."""
