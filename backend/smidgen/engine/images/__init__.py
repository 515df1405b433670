"""A request's images, from what the caller sent to pixels and tokens. Nothing here needs torch."""
