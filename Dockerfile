# docker build --target cpu -t tercet .
# docker build --target cuda -t tercet:cuda .

FROM python:3.12-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# A PDF may leave out its Chinese, Japanese or Korean font. PDFium has its own for Latin letters.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-noto-cjk && rm -rf /var/lib/apt/lists/*

FROM base AS compiler
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

FROM compiler AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels . && cp constraints.txt /wheels

# Triton compiles its launchers as it runs, so this image keeps the C compiler. torch brings CUDA's libraries.
FROM compiler AS cuda
COPY --from=wheel /wheels /wheels
RUN pip install --constraint /wheels/constraints.txt "$(echo /wheels/*.whl)[audio,otel,parquet]" && install -d -m 1777 /cache
# Any user id will do, with or without a name or a home. Only /cache and /tmp are written to.
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton XDG_CACHE_HOME=/cache HOME=/tmp USER=tercet
USER 10001
EXPOSE 8000
ENTRYPOINT ["tercet"]

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY --from=wheel /wheels /wheels
RUN pip install --constraint /wheels/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && pip install --constraint /wheels/constraints.txt "$(echo /wheels/*.whl)[audio,otel,parquet]" \
    && install -d -m 1777 /cache
ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache HOME=/tmp USER=tercet
USER 10001
EXPOSE 8000
ENTRYPOINT ["tercet"]
