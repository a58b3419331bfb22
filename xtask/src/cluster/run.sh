# Runs the steps of a scenario, as the first process of the namespaces that isolate.sh makes.
# Prints KTAP, and stops at the first failure.
# shellcheck shell=bash source-path=SCRIPTDIR
set -euo pipefail
shopt -s inherit_errexit
HERE=$(realpath "${BASH_SOURCE%/*}")

# What follows rewires the network and the mounts that it sees.
if [[ $$ != 1 || $(ip -oneline link show up) ]]; then
	echo "this runs only in the namespaces of \`cargo xtask cluster\`"
	exit 1
fi

fail() {
	echo "$*"
	exit 1
}

# Repeats a command until it succeeds, and reports a long wait.
await() {
	local deadline=$((SECONDS + PATIENCE)) reported=$SECONDS
	until ("$@") >attempt 2>&1; do
		((SECONDS < deadline)) || fail "gave up waiting for: $*: $(<attempt)"
		if ((SECONDS - reported >= 90)); then
			note "still waiting for: $*: $(head -n 5 attempt)"
			reported=$SECONDS
		fi
		sleep "$PAUSE"
	done
}

# Steps write to a log that is shown only if they fail. This writes past it.
note() { echo "# ${1//$'\n'/$'\n# '}" >&3; }

# A silent VM is taken to hang, and a step can consist of many short waits.
report_progress() {
	while sleep 240; do note "after $((SECONDS / 60)) minutes: $(tail -n 1 step.log | cut -c -100)"; done
}

# Marks the current step as skipped, with the reason.
skip() { remark="SKIP $1"; }

report_failure() {
	set +e
	exec >&3 2>&3
	tail -n 40 step.log | cut -c -300 | sed 's/^/# /'
	[[ ! -e kubeconfig ]] || {
		kubectl --request-timeout=30s get pods --all-namespaces -o wide
		kubectl --request-timeout=30s get events --all-namespaces --field-selector type=Warning | tail
		tail -n 25 node-*/log/pods/kube-system_*/*/*.log
		tail -n 2 log/*.log
	} 2>&1 | cut -c -300 | sed 's/^/# /'
	echo "not ok $number $step"
}

if $IN_VM; then PATIENCE=450 PAUSE=5; else PATIENCE=180 PAUSE=0.5; fi
cd "$WORK"
source "$HERE/cluster.sh"
source "$HERE/traffic.sh"
source "$HERE/node_state.sh"
source "$HERE/steps.sh"
# shellcheck source=/dev/null
source "$HERE/scenarios/$1.sh"

exec 3>&1
printf 'KTAP version 1\n1..%d\n' ${#STEPS[@]}
! $IN_VM || report_progress &
trap report_failure EXIT
number=0
for step in "${STEPS[@]}"; do
	number=$((number + 1)) started=$SECONDS remark=
	$step >step.log 2>&1
	echo "ok $number $step # ${remark:-$((SECONDS - started)) s}"
done
trap - EXIT
