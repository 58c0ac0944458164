"""The user's settings, filters and ignore rules apply in a sandbox, and their logins do not get there."""

import shutil

import pytest
from helpers import out, write

import shepherd as sp

pytestmark = pytest.mark.usefixtures("backend")
START = "git init -q; git add -A; git commit -qm Start"


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs Git LFS")
async def test_large_files_stay_real_and_reach_the_git_branch(project, user):
    user(
        project,
        f"git lfs install --skip-repo; seq 5000 > big.bin; echo '*.bin filter=lfs -text' > .gitattributes; {START}",
    )
    async with sp.open(project) as root:
        assert (
            await out(root, "git status --short; rm big.bin; git checkout -- .; wc -l < big.bin") == "5000\n"
        )
        assert (await root.apply()).paths == []
        await out(root, "seq 6000 > big.bin; git commit -qam Longer; seq 7000 > new.bin")
        await root.apply(git_branch="longer")
    assert user(project, "git merge -q longer; git lfs fsck; cat big.bin new.bin | wc -l").endswith("13000\n")
    assert user(project, "git show HEAD:new.bin").startswith("version https://git-lfs")


async def test_filters_hooks_and_included_settings_apply(project, home, user):
    write(home / "scripts" / "rot13", "#!/bin/sh\nexec tr a-z n-za-m\n").chmod(0o755)
    write(home / "hooks" / "commit-msg", '#!/bin/sh\necho Checked >> "$1"\n').chmod(0o755)
    write(home / "work", "[user]\nemail = ada@work.example.com\n")
    write(home / ".config" / "git" / "attributes", "README filter=rot\n")
    script = f"""
    git config --global filter.rot.clean '~/scripts/rot13'; git config --global filter.rot.smudge {home}/scripts/rot13
    git config --global includeIf.gitdir:{project}/.path work; git config --global core.hooksPath '~/hooks'
    git config --global alias.last 'log -1 --format="%ae %s"'
    """
    user(project, script + START)
    async with sp.open(project) as root:
        assert await out(root, "git status --short; rm README; git checkout -- .; cat README") == "hello\n"
        said = await out(root, "echo abc > README; git commit -qam Work; git last; git show HEAD:README")
        assert said == "ada@work.example.com Work Checked\nnop\n"


async def test_no_login_reaches_the_sandbox_or_the_trace(project, home, user):
    write(home / ".git-credentials", "https://ada:DECOY@example.com\n")
    script = """
    for where in --global --local; do
        git config $where credential.helper '!echo password=DECOY'
        git config $where http.https://example.com/.extraheader 'AUTHORIZATION: basic DECOY'
        git config $where url.https://DECOY@example.com/.insteadOf https://example.org/
        git config $where github.token DECOY
        git config $where commit.gpgSign true
    done
    git remote add origin https://ada:DECOY@example.com/repository.git
    echo '# url = https://DECOY@example.com' >> .git/config
    """
    user(project, START + script)
    async with sp.open(project) as root:
        seen = await out(
            root, 'git commit -q --allow-empty -m Work; git config -l; cat .git/config "$GIT_CONFIG_SYSTEM"'
        )
        assert "remote.origin.url=https://example.com/repository.git" in seen and "DECOY" not in seen
    with sp.Store(project) as store:
        keys = store.graph.database.rows("SELECT id FROM objects")
        assert not any(b"DECOY" in store.graph.objects.get(key) for (key,) in keys)
    assert "DECOY" in (project / ".git" / "config").read_text()


async def test_the_users_global_rules_decide_too(project, home, user):
    write(home / ".config" / "git" / "ignore", "*.local\n")
    user(project, f"{START}; echo '*.TMP' > .git/info/exclude; git config core.ignoreCase true")
    async with sp.open(project) as root:
        assert await out(root, "touch a.local b.tmp c; git status --short") == "?? c\n"
        assert (await root.apply()).paths == ["c"]


@pytest.mark.parametrize("in_repository", [False, True])
async def test_the_rules_are_those_that_stand_after_the_apply(project, user, in_repository):
    write(project / ".gitignore", "generated/\n\n\n\n")
    user(project, START if in_repository else "true")
    async with sp.open(project) as root:
        await out(root, "sed -i s/generated/build/ .gitignore")
        script = "for d in generated build private node_modules; do mkdir $d; touch $d/x; done"
        await out(root, f"{script}; mkdir .venv; echo '*' > .venv/.gitignore")
        write(project / ".gitignore", "generated/\n\n\n\nprivate/\n")
        assert (await root.apply()).paths == [".gitignore", "generated/x"]


async def test_what_the_agent_adds_by_force_is_written_unless_it_replaces_an_ignored_file(project, user):
    user(
        project,
        f"echo '*.env' > .gitignore; echo mine > my.env; mkdir node_modules; touch node_modules/kept; {START}",
    )
    async with sp.open(project) as root:
        await out(root, "echo agent | tee my.env example.env node_modules/{kept,new}; git add -f *.env")
        assert (await root.apply()).paths == ["example.env", "node_modules/kept"]
