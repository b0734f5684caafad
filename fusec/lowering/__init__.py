"""From fusion regions to loop nests, and from there to tiled and vectorised loops."""
