//! Reading `allocnet doctor`'s report.

use serde_json::Value;

use super::{Node, allocnet_bin, command};

#[derive(Debug)]
pub struct Diagnosis(pub Value);

impl Node {
    #[track_caller]
    pub fn doctor(&self) -> Diagnosis {
        self.doctor_with(&[], &[])
    }

    /// Asserts too that the exit status agrees with the report.
    #[track_caller]
    pub fn doctor_with(&self, args: &[&str], env: &[(&str, String)]) -> Diagnosis {
        let mut doctor = command(allocnet_bin());
        doctor.args(["doctor", "--json"]).args(args);
        let outcome = self.run(doctor.envs(env.iter().cloned()));
        let diagnosis = Diagnosis(outcome.json());
        let healthy = diagnosis.with_status("problem").is_empty();
        assert_eq!(diagnosis.0["healthy"], healthy);
        assert_eq!(outcome.status.code(), Some(i32::from(!healthy)), "{outcome:#?}");
        diagnosis
    }
}

impl Diagnosis {
    pub fn checks(&self) -> &[Value] {
        self.0["checks"].as_array().unwrap()
    }

    pub fn with_status(&self, status: &str) -> Vec<&str> {
        let checks = self.checks().iter().filter(|check| check["status"] == status);
        checks.map(|check| check["name"].as_str().unwrap()).collect()
    }

    /// Asserts the check's status, and that its findings or its reason to skip have each of `words`.
    #[track_caller]
    pub fn expect(&self, name: &str, status: &str, words: &[&str]) -> &Self {
        let check = self.checks().iter().find(|check| check["name"] == name);
        let check = check.unwrap_or_else(|| panic!("there is no check {name}"));
        assert_eq!(check["status"], status, "{check:#}");
        let findings = check["findings"].as_array().unwrap().iter();
        let texts = findings.flat_map(|finding| [&finding["cause"], &finding["remedy"]]);
        let texts: Vec<_> = texts.chain([&check["skipped"]]).filter_map(Value::as_str).collect();
        for word in words {
            assert!(texts.iter().any(|text| text.contains(word)), "{word:?} is not in {check:#}");
        }
        self
    }

    /// Asserts that exactly these checks have findings.
    #[track_caller]
    pub fn only(&self, names: &[&str]) -> &Self {
        let loud = self.checks().iter().filter(|check| check["findings"][0].is_object());
        let loud: Vec<&Value> = loud.collect();
        let found: Vec<&Value> = loud.iter().map(|check| &check["name"]).collect();
        assert_eq!(found, names, "{loud:#?}");
        self
    }

    /// Asserts one problem, and no finding of any other check.
    #[track_caller]
    pub fn problem(&self, name: &str, words: &[&str]) {
        self.expect(name, "problem", words).only(&[name]);
    }

    #[track_caller]
    pub fn warning(&self, name: &str, words: &[&str]) {
        self.expect(name, "warning", words).only(&[name]);
    }

    #[track_caller]
    pub fn silent(&self) {
        self.only(&[]);
    }
}
