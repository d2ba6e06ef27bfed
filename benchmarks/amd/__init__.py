"""Reads compiled AMD code, finds its inner loop, and runs that on a model of a compute unit."""
