#!/bin/sh
# Puts a release of markdown-it into the page, unchanged, with its licence and those of the packages that it bundles.
# Usage: sh frontend/http/update_markdown_it.sh VERSION
set -eu
version=$1
page=$(cd "$(dirname "$0")/page" && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

npm install --prefix "$folder" --ignore-scripts --no-audit --no-fund "markdown-it@$version"
cd "$folder/node_modules"
cp markdown-it/dist/browser/markdown-it.esm.min.mjs "$page/markdown-it.js"
{
    echo "markdown-it.js is dist/browser/markdown-it.esm.min.mjs of the npm package markdown-it $version."
    echo "Its SHA-256 is $(sha256sum < "$page/markdown-it.js" | cut -d ' ' -f 1)."
    for package in *; do
        [ "$package" = argparse ] && continue  # only its command line uses this
        printf '\n==== %s ====\n\n' "$package"
        cat "$package"/LICENSE*
    done
} > "$page/markdown-it.txt"
