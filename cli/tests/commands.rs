//! What `info`, `bench` and `validate` print, and what they make of bad input.

mod support;

use std::fs;

use serde_json::{Value, json};
use support::{Job, TAGWEAVE, tagweave};

fn json_of(job: Job) -> Value {
    serde_json::from_str(&job.exits(0).stdout()).unwrap()
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

#[test]
fn info_lists_every_provider_with_its_limits_and_library() {
    let info = json_of(tagweave("info --json"));
    for name in ["shm", "tcp", "ucx", "ofi"] {
        let provider = named(&info["providers"], name);
        assert_eq!([&provider["available"], &provider["extended_cid"]], [true; 2], "{provider}");
        assert!(provider["reason"].is_string() && provider["max_tag"].as_u64() >= Some(32_767));
    }
    assert!(named(&info["providers"], "ucx")["details"]["version"].is_string());
    let text = tagweave("info --mca pml tcp").exits(0);
    text.prints("CID 20, rank 20, tag 24").prints("RDMA ports").prints("machine uses tcp;");
}

#[test]
fn info_says_why_a_provider_is_unavailable() {
    let info = json_of(tagweave("info --json --mca pml ucx --mca pml_ucx_library missing.so"));
    let ucx = named(&info["providers"], "ucx");
    assert_eq!((&ucx["available"], &info["chosen"]), (&json!(false), &Value::Null));
    assert!(ucx["reason"].as_str().unwrap().contains("missing.so"), "{ucx}");
}

#[test]
fn info_gives_the_source_of_each_parameter() {
    let info = |options| {
        tagweave(&format!("info --params --tune mine.conf --mca timing 0 {options}"))
            .file("mine.conf", "timing = 1\npml = tcp\ncid_exchange = pmix\n")
            .env("TAGWEAVE_MCA_cid_exchange", "fabric")
    };
    let parameters = &json_of(info("--json"))["parameters"];
    for (name, value, source) in [
        ("timing", "0", "--mca"),
        ("cid_exchange", "fabric", "TAGWEAVE_MCA_cid_exchange"),
        ("pml", "tcp", "mine.conf:2"),
        ("pml_base_verbose", "0", "default"),
    ] {
        let parameter = named(parameters, name);
        assert_eq!([&parameter["value"], &parameter["source"]], [value, source]);
    }
    info("").exits(0).prints("\npml = tcp (mine.conf:2)\n");
}

#[test]
fn plain_bench_prints_five_columns_for_each_workload() {
    let rows = [
        ("latency:8", "us"),
        ("rate:1", "M/s"),
        ("bandwidth:2097152", "GB/s"),
        ("exchange:4096", "us"),
        ("posted:64", "us"),
        ("unexpected:64", "us"),
        ("dup:1", "us"),
        ("create:10", "us"),
    ];
    let bench = tagweave("run -n 2").args([TAGWEAVE, "bench", "--plain"]);
    let output = bench.args(rows.map(|row| row.0)).exits(0).stdout();
    assert_eq!(output.lines().count(), rows.len(), "{output}");
    for (line, (workload, unit)) in output.lines().zip(rows) {
        let [name, value, found_unit, before, after] = line.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("`{line}` does not have five columns");
        };
        assert_eq!((name, found_unit), (workload, unit));
        assert!(
            value.parse::<f64>().is_ok()
                && [before, after].map(str::parse::<u32>).iter().all(Result::is_ok)
        );
    }
}

#[test]
fn bench_launches_itself_for_a_table_json_and_a_plot() {
    let table = tagweave("bench --nodes 2 latency:8 latency:1k dup:1 --plot speed.svg").exits(0);
    let svg = fs::read_to_string(table.path("speed.svg")).unwrap();
    table.prints("two ranks over shm,tcp").prints("1 KiB").prints("[3/3]");
    assert!(svg.starts_with("<svg") && svg.contains("latency over shm,tcp"), "{svg}");
    assert_eq!(svg.matches("<circle").count(), 3);

    let results = json_of(tagweave("bench --threads --json --mca pml tcp rate:8"));
    let (provider, rate) = (&results["provider"], &results["results"][0]);
    assert_eq!([provider, &rate["workload"], &rate["unit"]], ["tcp", "rate", "M/s"]);
    let figures = ["lowest", "value", "highest"].map(|name| rate[name].as_f64().unwrap());
    assert!(figures[0] > 0.0 && figures.is_sorted());
}

#[test]
fn validate_counts_a_skipped_check_apart() {
    let suite = tagweave("validate -n 1 receive_selects_by").exits(0);
    let expected = "ok       matching::receive_selects_by_tag\n\
        skipped  matching::receive_selects_by_source (needs 2 ranks)\n\n\
        1 skipped\n1 passed, 0 failed\n";
    assert!(suite.stdout().ends_with(expected));
    assert_eq!(tagweave("validate --list by_source").exits(0).stdout().lines().count(), 1);
}

#[test]
fn validate_goes_on_after_a_failure_and_exits_with_it() {
    let suite = tagweave("validate --mca pml_base_max_cid 12 first_use threads_share").exits(1);
    let suite = suite.prints("FAILED   cids::first_use").prints("has used all 12 CIDs");
    assert!(suite.stdout().ends_with("\n1 passed, 1 failed\n"));
}

/// Without an eager protocol, two ranks that both send first wait for each other.
#[test]
fn validate_ends_a_job_that_hangs_and_names_the_check() {
    tagweave("validate -n 2 --deadline 3 --mca pml_shm_eager_limit 0 small_send")
        .exits(1)
        .says("did not finish requests::small_send_ends_without_a_receive within 3s");
}

#[test]
fn report_holds_hosts_checks_and_every_pair_of_nodes() {
    let suite = tagweave("validate -n 4 --nodes 3 --mca pml tcp --report out.json empty_message");
    let suite = suite.exits(0).prints("pairs timed: 3").prints("1 passed, 0 failed\n");
    let report: Value = serde_json::from_slice(&fs::read(suite.path("out.json")).unwrap()).unwrap();
    assert_eq!([&report["provider"], &report["parameters"]["pml"]], ["tcp"; 2]);
    assert_eq!(report["checks"][0]["result"], "passed");
    let list = |name| report[name].as_array().unwrap().iter();
    assert_eq!(list("nodes").map(|node| node["ranks"].as_array().unwrap().len()).sum::<usize>(), 4);
    assert!(list("nodes").all(|node| node["name"].is_string() && node["devices"].is_array()));
    let timed = |pair: &&Value| pair["latency_us"].as_f64() > Some(0.0);
    assert_eq!(list("pairs").filter(timed).count(), 3);
}

#[test]
fn bad_input_names_its_cause_and_the_remedy() {
    for (arguments, status, words) in [
        ("info --mca pml tpc", 1, "unknown provider `tpc` in `pml`; the nearest is `tcp`"),
        ("info --mca cid_exchnge pmix", 1, "the nearest is `cid_exchange`"),
        ("bench --mca pml_base_max_cid lots", 1, "cannot be `lots`: it takes a whole number"),
        ("validate --tune broken.conf", 1, "broken.conf:2: expected `NAME = VALUE`"),
        ("validate --tune missing.conf", 1, "cannot read the parameter file missing.conf"),
        ("validate --mca pml ucx --mca pml_ucx_library missing.so", 1, "ucx: "),
        ("validate --mca pml shm --nodes 2", 1, "it works only within a node"),
        ("validate matchng", 1, "the nearest is `matching`"),
        ("validate --deadline 0", 2, "seconds above zero"),
        ("validate --report missing/out.json", 1, "cannot write missing/out.json"),
        ("bench --plot missing/out.svg", 1, "cannot write missing/out.svg"),
        ("bench latncy:8", 2, "the nearest is `latency`"),
        ("bench latency", 2, "expected WORKLOAD:ARG"),
        ("bench latency:0", 2, "from 1 to 67108864"),
        ("bench posted:100", 2, "a power of two"),
        ("bench -n 3", 1, "takes two ranks, not 3"),
    ] {
        tagweave(arguments).file("broken.conf", "pml = tcp\ntiming\n").exits(status).says(words);
    }
    tagweave("info").env("TAGWEAVE_MCA_timng", "1").exits(1).says("the nearest is `timing`");
    tagweave("run -n 2").args([TAGWEAVE, "validate", "-n", "3"]).exits(1).says("started 2 ranks");
    tagweave("validate").env("SLURM_STEP_NUM_TASKS", "4").exits(1).says("--mpi=pmix");
}

#[test]
fn np_counts_ranks_unless_it_belongs_to_the_program() {
    let job = tagweave("run -np 2 echo a -np 3 : -np 1 echo b -np").exits(0);
    assert_eq!(job.sorted_lines(), ["a -np 3", "a -np 3", "b -np"]);
    assert_eq!(tagweave("run -n 1 echo -np 3").exits(0).stdout(), "-np 3\n");
    tagweave("run -np 0 echo").exits(2).says("invalid value '0'");
    tagweave("run -n p echo -np").exits(2).says("invalid value 'p'");
    tagweave("validate -np 2 --quick arguments").exits(0).prints(" 0 failed");
}

#[test]
fn bash_completes_public_subcommands_and_their_options() {
    let script = tagweave("completions bash").exits(0).stdout();
    let offers = |words: &str| {
        let complete = r#". ./script; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _tagweave tagweave "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}""#;
        let bash = Job::new("bash").file("script", &script).args(["-c", complete, "bash"]);
        bash.args(words.split(' ')).exits(0).stdout()
    };
    assert_eq!(offers("tagweave g"), "grow\n");
    assert_eq!(offers("tagweave run --bind"), "--bind-to\n");
    assert_eq!(offers("tagweave run --bind-to c"), "core\n");
}

#[test]
fn each_public_subcommand_has_a_man_page() {
    let job = tagweave("man-pages new/man1").exits(0);
    let page = |name| fs::read_to_string(job.path(&format!("new/man1/{name}.1")));
    assert!(page("tagweave").unwrap().contains(r"tagweave\-validate(1)"));
    assert!(page("tagweave-run").unwrap().contains(r"\-\-bind\-to"));
    assert!(page("tagweave-guard-job").is_err());
    tagweave("man-pages taken").file("taken", "").exits(1).says("write to taken");
}
