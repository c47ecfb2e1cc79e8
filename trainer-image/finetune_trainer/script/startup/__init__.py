"""Goes on a script's PYTHONPATH, so that each of its Python processes runs `sitecustomize.py`."""
