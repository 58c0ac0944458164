# Brings the user's refs into the agent's repository, which has their objects already.
# $TMPDIR/base is the user's Git directory as the branch last saw it, and $TMPDIR/theirs as it is now.
old=$(head_of own) base=$(head_of base) theirs=$(head_of theirs)
own_branch=$(branch_of own)

# Each ref that the user moved and the agent did not.
for name in own base theirs; do
    git_in $name for-each-ref --format="%(if)%(symref)%(then)%(else)$name %(refname) %(objectname)%(end)"
done | awk -v current="$own_branch" '
    NF { id[$1, $2] = $3 ""; refs[$2] }
    END {
        for (ref in refs)
            if (ref != current && id["own", ref] == id["base", ref] && id["theirs", ref] != id["base", ref])
                print (id["theirs", ref] == "" ? "delete " ref : "update " ref " " id["theirs", ref])
    }' | sort | while read -r change; do git update-ref --stdin <<< "$change" || true; done

if [[ ! $theirs ]]; then
    exit
elif [[ $old == "$base" && $own_branch == "$(branch_of base)" ]]; then  # The agent has made no commit.
    if [[ $(branch_of theirs) ]]; then
        git symbolic-ref HEAD "$(branch_of theirs)"
        git update-ref -m sync HEAD "$theirs"
    else
        git update-ref -m sync --no-deref HEAD "$theirs"
    fi
elif [[ ! $old || $theirs == "$base" ]] || git merge-base --is-ancestor "$theirs" "$old"; then
    exit
elif git merge-base --is-ancestor "$old" "$theirs"; then
    git update-ref -m sync HEAD "$theirs"
else
    tree=$(merge_trees "$(git merge-base "$old" "$theirs" || echo "$empty_tree")" "$old" "$theirs" ours)
    message=(-m "Merge the commits of the project's directory")
    if [[ ! -e $TMPDIR/conflicted ]]; then message+=(-m "$clean_sync"); fi
    git update-ref -m sync HEAD "$(git commit-tree "$tree" -p "$old" -p "$theirs" "${message[@]}")"
fi

# What the agent has staged stays so, unless the user's commits changed the same files.
git read-tree -i -m "${old:-$empty_tree}" HEAD 2> /dev/null || git reset -q
