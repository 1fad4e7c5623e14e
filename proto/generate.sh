#!/usr/bin/env bash
# Regenerates proto/*_pb2.py*. With --check, fails if they are stale and changes nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

# This release writes code that every supported protobuf loads. It needs protobuf<7, hence its own environment.
if ! build/protoc/bin/python -c 'import grpc_tools' 2>/dev/null; then
    python3 -m venv build/protoc
    build/protoc/bin/pip install -q grpcio-tools==1.72.1
fi
rm -rf build/pb && mkdir -p build/pb
build/protoc/bin/python -m grpc_tools.protoc -Iblobflow/proto=proto --python_out=build/pb --pyi_out=build/pb proto/*.proto

for fresh in build/pb/blobflow/proto/*_pb2.py*; do
    kept="proto/$(basename "$fresh")"
    if [ "${1:-}" != --check ]; then
        cp "$fresh" "$kept"
    elif ! cmp -s "$fresh" "$kept"; then
        echo "$kept is stale: run proto/generate.sh" >&2
        exit 1
    fi
done
