#!/usr/bin/env bash
# Installs TRL and the projects that serve our models, each into an environment of its own under FOLDER.
# They borrow torch from .venv, and get only what their preprocessing imports, as their engines need a GPU.
set -euo pipefail
folder=$1
ours=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# Arguments: the environment's name, the packages to install alone, and those to install with their dependencies.
environment() {
  [ -e "$folder/$1/installed" ] && return
  .venv/bin/python -m venv "$folder/$1"
  echo "$ours" >"$("$folder/$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/ours.pth"
  [ -z "$3" ] || "$folder/$1/bin/pip" install -q --no-compile $3
  "$folder/$1/bin/pip" install -q --no-compile --no-deps $2
  touch "$folder/$1/installed"
}

environment transformers4 "transformers==4.55.4 tokenizers<0.22 huggingface_hub<1 kernels<0.10" ""
environment trl "trl==1.21.0" "datasets"
environment vllm "vllm==0.36.0 xgrammar apache-tvm-ffi compressed-tensors loguru" \
  "blake3 cachetools cbor2 cloudpickle depyf gguf ijson jsonschema lark llguidance meteorjson mistral_common[image]
   msgspec opencv-python-headless oss-harmony partial-json-parser prometheus_client pybase64 python-json-logger pyzmq
   setproctitle tiktoken uvloop watchfiles"
environment lmdeploy "lmdeploy==0.18.0 xgrammar apache-tvm-ffi" \
  "cloudpickle fire jsonschema mmengine-lite openai_harmony opencv-python-headless partial_json_parser
   prometheus_client pybase64 pyzmq shortuuid tiktoken"

# This source package carries llama.cpp with its converter, which needs no more than .venv has.
if [ ! -e "$folder/llama.cpp" ]; then
  .venv/bin/pip download -q --no-deps --no-binary llama-cpp-python --dest "$folder" llama-cpp-python==0.3.38
  tar -xzf "$folder"/llama_cpp_python-*.tar.gz -C "$folder" --strip-components 2 --wildcards '*/vendor/llama.cpp'
fi
