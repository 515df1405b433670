"""Images on the device: rank 0 encodes them, and every rank puts their features into its steps."""
