from smidgen.model.draft_head import Draw, Head, HeadSpec, LoadedHead, Served, StoredHead

__all__ = ["Draw", "Head", "HeadSpec", "LoadedHead", "Served", "StoredHead"]
