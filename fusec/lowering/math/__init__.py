"""Math functions as arithmetic, so that they vectorise and give the same bits on every target."""
