"""The scripts' packages. Python puts a script's folder on its path, so each imports `lib.NAME`."""
