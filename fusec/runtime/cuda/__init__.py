"""Runs programs on a GPU. Nothing here touches CUDA until a program is to be run."""
