//! States of a node that several commands are tried on.

use crate::fixtures::*;

pub fn record_path(sandbox: &Sandbox) -> String {
    format!("{RECORDS}/nomad:{}:eth0.json", sandbox.id)
}

/// The row of a table that has `word`.
#[track_caller]
pub fn row<'a>(table: &'a str, word: &str) -> &'a str {
    let found = table.lines().find(|row| row.contains(word));
    found.unwrap_or_else(|| panic!("{word:?} is not in:\n{table}"))
}

/// A call that waits for the host-wide lock, half done.
pub struct StuckCall {
    holder: Process,
    call: Process,
}

impl StuckCall {
    pub fn finish(self) {
        self.holder.finish().ok();
        self.call.finish().ok();
    }
}

impl Node {
    /// The output of a subcommand that must succeed.
    #[track_caller]
    pub fn says(&self, args: &[&str]) -> String {
        self.allocnet(args).success().stdout
    }

    /// What a subcommand that must fail with status 1 complains of.
    #[track_caller]
    pub fn refuses(&self, args: &[&str]) -> String {
        let outcome = self.allocnet(args);
        assert_eq!(outcome.status.code(), Some(1), "{outcome:#?}");
        outcome.stderr
    }

    /// A workload of a job in the group `servers`, on one TCP port.
    pub fn job(&self, network: &Network, job: &str, port: u16) -> Workload {
        let args =
            format!("IgnoreUnknown=1;NOMAD_JOB_ID={job};NOMAD_GROUP_NAME=servers;NOMAD_NAMESPACE=prod");
        self.attach(network, job, self.sandbox().with_ports([tcp(port, 80)]).with_args(&args))
    }

    pub fn edit_record(&self, sandbox: &Sandbox, edit: impl FnOnce(&mut Value)) {
        let mut record: Value = serde_json::from_str(&self.read(&record_path(sandbox))).unwrap();
        edit(&mut record);
        self.write(&record_path(sandbox), record.to_string());
    }

    /// Makes the record look as if a host that this one cannot see had written it.
    pub fn put_out_of_sight(&self, sandbox: &Sandbox) {
        self.edit_record(sandbox, |record| record["host"]["pid_inode"] = json!(1));
        assert_eq!(self.lease(sandbox)["state"], "unknown");
    }

    /// `network` is a native one.
    pub fn stuck_call(&self, network: &Network, verb: &str, sandbox: &Sandbox) -> StuckCall {
        let holder = self.spawn(&mut shell("exec flock /var/lib/allocnet sh -c ': >/run/held; cat'"));
        wait_until("the lock is held", || self.exists("/run/held"));
        let stdin = first_stdin(network, sandbox).to_string();
        let call = self.spawn(&mut self.plugin_command(network, "allocnet", verb, sandbox));
        let call = call.feed(stdin.as_bytes());
        wait_until("the call is at work", || self.lease(sandbox)["cause"] == "in_progress");
        StuckCall { holder, call }
    }

    /// Every file of the state with its time, and all that the kernel has of the network.
    pub fn snapshot(&self) -> String {
        let files = "find /var/lib /etc/allocnet -printf '%p %s %T@ %l\\n' | sort";
        // Not the carrier, which the kernel reports in its own time.
        let kernel = "grep . /sys/class/net/*/flags /proc/sys/net/ipv4/ip_forward; ip -4 -oneline address";
        self.sh(&format!("{files}; {kernel}; nft --stateless list ruleset"))
    }
}
