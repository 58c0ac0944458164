# Commits what the agent left uncommitted, and packs what the user's repository lacks.
# $seen_files is the tree from seen.sh, and standard input lists commits that the user's repository has.
sed 's/^/^/' > "$TMPDIR/known"
tip=$(head_of own) seen=$(head_of seen)
base=$(git merge-base "$tip" "$seen" 2> /dev/null || echo "${seen:-$empty_tree}")

# The files as they would be had the agent committed all its work. The user's uncommitted work is among them.
expected=$(merge_trees "$base" "${tip:-$empty_tree}" "$seen_files" ours)
tree=$(merge_trees "$expected" "${tip:-$empty_tree}" "$(tree_of_files)" theirs)

if [[ ! $tip || $tree != "$(git rev-parse "$tip^{tree}")" ]]; then
    tip=$(git commit-tree "$tree" ${tip:+-p "$tip"} -m "$message")
else  # A merge that a sync made, and that nothing builds on, is no work of the agent's.
    while [[ $(git show -s --format=%b "$tip") == "$clean_sync" ]]; do tip=$(git rev-parse "$tip^"); done
    base=$(git merge-base "$tip" "$seen" 2> /dev/null || echo "$base")
fi

echo "$tip" >> "$TMPDIR/known"
git pack-objects -q --revs --stdout < "$TMPDIR/known" > "$TMPDIR/pack"
git diff-tree -r -z --no-renames --raw "$base" "$tip" > "$TMPDIR/changes"
git status -z --porcelain=v2 --no-renames --untracked-files=normal > "$TMPDIR/status"
if [[ -d $own/lfs/objects ]]; then
    git rev-list --stdin < "$TMPDIR/known" | git diff-tree --stdin --root -r -m -p -G'^oid sha256:' --no-textconv |
        sed -n 's/^+oid sha256://p' | sort -u > "$TMPDIR/lfs"
fi
echo "$tip"
git rev-list --count "$tip" ${seen:+--not "$seen"}
