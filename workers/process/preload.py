"""What every worker imports, for the fork server to import once. Nothing here may start a thread or touch a device."""

from transformers import AutoTokenizer

from tercet.workers.process import link, worker

__all__ = ["AutoTokenizer", "link", "worker"]
