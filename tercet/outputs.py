"""A request's results, at the place where vLLM has them."""

from tercet.frontend.outputs import CompletionOutput, PoolingRequestOutput, RequestOutput

__all__ = ["CompletionOutput", "PoolingRequestOutput", "RequestOutput"]
