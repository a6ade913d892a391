from trl import GRPOConfig

__all__ = ["GRPOConfig"]
