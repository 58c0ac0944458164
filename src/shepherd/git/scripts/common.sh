# What the other scripts share. They run in a scratch sandbox, since the repository there is an agent's.
set -euo pipefail
shopt -s inherit_errexit
export LC_ALL=C GIT_CONFIG_COUNT=2
export GIT_CONFIG_KEY_0=core.hooksPath GIT_CONFIG_VALUE_0=/dev/null GIT_CONFIG_KEY_1=gc.auto GIT_CONFIG_VALUE_1=0
cd "$(git rev-parse --show-toplevel)"
own=$(git rev-parse --absolute-git-dir)
empty_tree=$(git hash-object -t tree /dev/null)
clean_sync='Shepherd-Sync: clean'

# git_in NAME ARGUMENT...: Git on the refs of $TMPDIR/NAME, or with "own" on this repository's.
git_in() {
    local directory=$TMPDIR/$1
    if [[ $1 == own ]]; then directory=$own; fi
    GIT_OBJECT_DIRECTORY=$own/objects git --git-dir="$directory" "${@:2}"
}

# Both print nothing if there is none.
head_of() { git_in "$1" rev-parse -q --verify HEAD || true; }
branch_of() { git_in "$1" symbolic-ref -q HEAD || true; }

# Prints the tree that committing every file would give, the well-known caches aside.
tree_of_files() (
    export GIT_INDEX_FILE=$TMPDIR/files.index
    if [[ -f $own/index ]]; then cp -p "$own/index" "$GIT_INDEX_FILE"; fi
    mkdir -p "$own/info"
    printf '%s\n' '' $well_known >> "$own/info/exclude"
    git add -A >&2
    git write-tree
)

# merge_trees BASE OURS THEIRS SIDE: prints the merged tree, with each conflict settled for SIDE, ours or theirs.
# It creates $TMPDIR/conflicted if there was one. Before Git 2.43, no single command does this.
merge_trees() (
    export GIT_INDEX_FILE=$TMPDIR/merge.index
    rm -f "$GIT_INDEX_FILE"
    git() { command git -c core.sparseCheckout=false -c index.sparse=false "$@"; }
    git read-tree -i -m --aggressive "$1" "$2" "$3"
    local side=$4 winner=3 path mode id stage
    if [[ $side == ours ]]; then winner=2; fi
    git ls-files -z --unmerged | cut -z -f2- | uniq -z > "$TMPDIR/unmerged"
    while IFS= read -r -d '' path; do
        local -a modes=() ids=()
        while read -r mode id stage _; do
            modes[stage]=$mode ids[stage]=$id
        done < <(git --literal-pathspecs ls-files --unmerged -- "$path")
        mode=${modes[winner]-} id=${ids[winner]-}
        if [[ ${ids[1]-} == "${ids[winner]-}" && ${modes[1]-} == "$mode" ]]; then  # A file against a directory.
            mode=${modes[5 - winner]-} id=${ids[5 - winner]-}
        elif [[ ${modes[1]-}${modes[2]-}${modes[3]-} == 100???100???100??? ]]; then
            for stage in 1 2 3; do git cat-file blob "${ids[stage]}" > "$TMPDIR/$stage"; done
            git merge-file -q -p "$TMPDIR"/{2,1,3} > /dev/null 2>&1 || touch "$TMPDIR/conflicted"
            if git merge-file -q "--$side" "$TMPDIR"/{2,1,3} 2> /dev/null; then
                id=$(git hash-object -w --no-filters "$TMPDIR/2")
            fi
            if [[ $mode == "${modes[1]}" ]]; then mode=${modes[5 - winner]}; fi
        else
            touch "$TMPDIR/conflicted"
        fi
        git update-index --force-remove -- "$path"
        if [[ $id ]]; then git update-index --add --replace --cacheinfo "$mode" "$id" "$path"; fi
    done < "$TMPDIR/unmerged"
    git write-tree
)
