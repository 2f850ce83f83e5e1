"""Scripts and command lines, read as text."""

import subprocess

import pytest

from lrsched import ScheduleError, from_config, warmup_cosine
from lrsched.dialects.reading.shell_script import launches

FLAGS = "--train-iters 100 --lr-warmup-iters 10 --lr-decay-style cosine"
RUN = f"python pretrain_gpt.py {FLAGS}"
COSINE = warmup_cosine(1e-3, 100, 10)

# Each starts `train` once, with arguments that reading alone can tell.
PLAIN_SCRIPTS = [
    "train a \\\n  b 'c d' \"e f\" g\\ h # i",
    "A=1; B=\"$A 2\"; train $B \"$B\" '$B' ${A}x \\$A a#b $ ''",
    'A="x\n  y \\\n z"; E=; train $A "$E" $E a$E" b"$A "\\n\\"" $\'q r\'',
    'A=(a \'b c\' # note\n d); A+=(e); train "${A[@]}" ${A[*]} $A ${A[1]} "x${A[@]}y"',
    "A=(a b); A=c; A+=d; train ${A[@]}",
    "export A=1 B=2; readonly C=3; declare -a D=(4 5); train $A $B $C ${D[@]}",
    'E=; S=s; train ${U:-1} ${E:-2} "${U-3}" ${S:-4} ${S:+5} ${S:?} ${V:=7} $V',
    'train ${1:-a} "$@" ${U:-${V:-"b"}} $*',
    "N=7; M=2; train $((N * (3 + 1) - 2)) $(( $N / M )) $((N % M)) $((2 ** 10))",
    "A=1; A=2 train $A",
    "A=1; (A=2); B=$(echo ')'; A=3) true; train $A",
    "A='--x \"b c\"'; eval train $A",
    'A=1; bash -c "train --x $A"',
    "f() { local X=$2; train $1 $X \"$@\"; }\nfunction g {\n f a 'b c'; }; g",
    "A=1; f() { train $A; }; A=2; A=3 f",
    "set -eu; set -- a b; train $2 $1",
    "cat <<EOF >/dev/null\ntrain no `true`\nEOF\ntrain yes 2>&1 </dev/null | cat",
    'A=1; bash <<-EOF\n\tB=2; train --x $A \\$B "c d"\n\tEOF',
    "A=1; bash <<'EOF'\nA=2; train --x $A\nEOF",
    "A=a; if [[ -n x && ( 1 < 2 ) ]]; then B=b; train $A $B; fi",
    "A=a; if false; then A=a; elif ! false; then B=1; else :; fi; { train $A; }",
    "A=a; case x in (y|'z)') B=1;; *) B=2; esac; case x in y) ;; esac; train $A",
    "A=a; while false; do B=1; done; for ((i = 0; i < 1; i++)); do train $A; done",
    "A=1; A=2 | cat; A=3 & { A=4; } | cat; time B=5; export 'C=6'; train $A $B $C",
    "f() { cat <<E >/dev/null\n}\nE\n}; f; cat <<A <<B >/dev/null\n'\nA\n(\nB\ntrain a",
    'bash <<E\ntrain --x "a\\"b"\nE',
    "export A=1; B=2 bash -c 'train --x $A $B'",
    "true && A=1 && train $A || exit 1",
    'echo train no >/dev/null; true "it\'s --prose" <(true); train yes; exit; train no',
]


@pytest.mark.parametrize("script", PLAIN_SCRIPTS)
def test_a_command_gets_the_words_that_bash_gives_it(script):
    stub = "train() { printf '%s\\0' \"$@\"; }; export -f train\n"
    printed = subprocess.run(["bash", "-c", stub + script], capture_output=True, text=True).stdout
    read = [launch.words[1:] for launch in launches(script) if launch.words[0] == "train"]
    assert read == [printed.split("\0")[:-1]]


@pytest.mark.parametrize(
    "script",
    [
        f"{RUN} --lr 1e-3",
        f"{RUN} --lr=1e-3 --no-load-rng -b 4 -- data",
        f"{RUN} --bf16 \N{EM DASH}lr 1e-3",
        f"{RUN} --lr 5 --lr 1e-3 /data/corpus",
        f"{RUN} --lr 1e-3 --wandb-name lr=7 min_lr=1",
        f"{RUN} --bf16 --seed 1 lr=1e-3",
        f"{FLAGS}\n--lr 1e-3\n",
        f"{RUN} --lr 1e-3 --save $HOME/$(date) --data-path $WEIGHT $DATA_PATH",
        f"mkdir -p --verbose out\ntorchrun $LAUNCHER_ARGS pretrain_gpt.py {FLAGS} --lr 1e-3",
        f"source venv/bin/activate\nsrun --ntasks 8 sh -c '{RUN} --lr 1e-3'",
        f'eval "$(conda shell.bash hook)"; {RUN} --lr ${{LR:-1e-3}}',
        f". missing.sh; LR=1e-3; {RUN} --lr $LR --data-path $DATA --sizes 1 $(seq 2 4)",
        f'{RUN} --lr 1e-3 "${{NEVER_SET[@]}}" "${{@:2}}"',
        f"xpk workload create --command='{RUN} --lr 1e-3'",
        f'A="--lr 1e-3"; if [ $X ]; then A="--fp8 $A"; fi; [ $Y ] && A+=" --bf16"; {RUN} $A',
        f'A=(--lr 1e-3); for x in a b; do A+=(--tag $x); done; {RUN} "${{A[@]}}"',
        f"if [ $X ]; then srun {RUN} --lr 1e-3; else {RUN} --lr 0.001; fi",
    ],
)
def test_what_the_schedule_does_not_need_may_be_anything(script):
    assert from_config(script) == COSINE


@pytest.mark.parametrize(
    "setting",
    [
        "",
        "LR=$1",
        "LR=$(cat rate)",
        "LR=`cat rate`",
        "LR=1e-3; if [ $BIG ]; then LR=1e-4; fi",
        "LR=1; [ $BIG ] || LR=10",
        "case $SIZE in small) LR=1e-3;; esac",
        "for LR in 1e-3 1e-4; do :; done",
        "LR=1e-3; read LR",
        "LR=1e-3; unset LR",
        "LR=1e-3; printf -v LR %s 2",
        "LR=1; ((LR++))",
        "LR=1; let 'LR *= 2'",
        "LR=1; X=$((LR += 1))",
        "LR=1e-3; f() { [ $X ] && return; LR=1; }; f",
        "[ $X ] && LR=1e-3; LR=${LR:-1e-4}",
        "LR=1e-3x; LR=${LR%x}",
        "A=(1 2); A[0]=3; LR=${A[0]}",
        "A=(1 2); LR=${A[$RANK]}",
        "A=($X 2); LR=${A[1]}",
        "set -- 1 2; shift; LR=$1",
        "LR=${X:+1e-3}",
        "LR=$((-7 / 2))",
        "LR=$((1 / 0))",
        "LR=$((010))",
        "LR=$((0x10))",
        "LR=$((-2 ** 2))",
        "LR=$((2 ** 63))",
        "LR=$((1 ? 2 : 3))",
        "LR=$((GPUS * 2))",
        "LR=$(($GPUS * 2))",
    ],
)
def test_a_value_that_reading_cannot_tell_is_not_guessed(setting):
    with pytest.raises(ScheduleError, match=r"^lr depends on (\$\w|the loop).*pass base_lr"):
        from_config(f"{setting}\n{RUN} --lr $LR")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f'[ $X ] && A="--min-lr 1e-4"; {RUN} --lr 1e-3 $A', r"min_lr depends on \$A"),
        (f"{RUN} --lr 1e-3 ${{X:+--min-lr 1e-4}}", r"min_lr depends on \$X"),
        (f"LR=1; for x in a b; do {RUN} --lr $LR; LR=2; done", r"lr depends on \$LR"),
        (f"{RUN} --lr $(rate)", r"lr depends on \$\(rate\)"),
        (
            f"{RUN} --lr 1e-3 \\\n# --bf16 \\\n --min-lr 0",
            "min_lr depends on line 3 .no backslash",
        ),
        (f"{RUN} --lr 1e-3 2e-3", r"lr=.*'2e-3'.* is not a number"),
        (f"{RUN} --lr 1e-3\n{RUN} --lr 2e-3", "lines 1 and 2 start runs with different schedules"),
        (f"\n{RUN} --lr '1e-3", "line 2: cannot be read as a shell script at '1e-3'"),
        (f"if true; then {RUN} --lr 1e-3", "at its end"),
        (f"{RUN} --lr 1e-3; fi", "at 'fi'"),
        (f"| {RUN}", "at '| python"),
        (f"{RUN} --lr \0", "is not text"),
    ],
)
def test_a_doubtful_script_is_refused(script, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(script)


@pytest.mark.parametrize(
    ("script", "unseen"),
    [
        (f"{RUN} --lr 1e-3 $MORE", r"\$MORE"),
        (f"{RUN} --lr 1e-3 --bf16 $EXTRA_ARGS", r"\$EXTRA_ARGS"),
        (f"{RUN} --lr 1e-3 $(cat more)", r"\$\(cat more\)"),
        (f". $DIR/settings.sh\n{RUN} --lr 1e-3 --bf16 $MORE", r"\$MORE after .*settings.sh"),
        (f"{RUN} --lr 1e-3 --seed 1 @more.txt", "@more.txt"),
        (f"{RUN} --lr 1e-3 $PLACE.lr=5", r"\$PLACE.lr=5"),
        (f"{RUN} --lr 1e-3 --seed 1 {{--min-lr,0}}", "{--min-lr,0}"),
    ],
)
def test_what_may_hold_more_options_is_refused(script, unseen):
    with pytest.raises(ScheduleError, match=f"takes settings from {unseen}"):
        from_config(script)


def test_a_script_is_never_run(tmp_path):
    witness = tmp_path / "witness"
    script = f"touch {witness}; X=$(touch {witness}); eval 'touch {witness}'\n{RUN} --lr 1e-3"
    assert from_config(script) == COSINE
    assert not witness.exists()
