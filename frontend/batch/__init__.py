"""`tercet batch`: offline work that resumes."""
