"""Keep the drafts that equal the tokens drawn before them."""
