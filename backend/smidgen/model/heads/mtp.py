from smidgen.model.mtp import MtpHead, MtpNames, MtpSpec

__all__ = ["MtpHead", "MtpNames", "MtpSpec"]
