//! `Builder`, in a build script and outside one.

use std::thread;

use cuda_allocator_build::{Builder, Error};

use crate::project::{Project, number_in, target_dir};

const FEATURES: &str = "[features]\ndefault = ['a']\na = []\nb = []";
const BY_FEATURES: &str = r#"7000 + cfg!(feature = "a") as u32 + 10 * cfg!(feature = "b") as u32"#;

fn builder(project: &Project) -> Builder {
    Builder::for_package(project.path(".")).target_dir(target_dir().join("kernels"))
}

#[test]
#[ignore = "needs rust-src"]
fn builds_at_once_each_get_their_own_features() {
    let project = Project::new("at_once", FEATURES);
    project.set_number(BY_FEATURES);
    let usual = builder(&project);
    let only_b = usual.clone().default_features(false).features(["b"]);
    thread::scope(|scope| {
        for (builder, number) in [(usual.clone().features(["b"]), 7011), (usual, 7001), (only_b, 7010)] {
            scope.spawn(move || {
                (0..3).for_each(|_| assert_eq!(number_in(&builder.compile().unwrap()), number))
            });
        }
    });
}

#[test]
#[ignore = "needs rust-src"]
fn another_package_under_another_name() {
    let kernels = Project::new("elsewhere", FEATURES);
    kernels.set_number(BY_FEATURES);
    let host = Project::new("loader", "[features]\ndefault = ['b']\nb = []");
    let builder = format!("cuda_allocator_build::Builder::for_package({:?})", kernels.path("."));
    host.write("build.rs", &format!(r#"fn main() {{ {builder}.name("other").build().unwrap() }}"#));
    host.replace("src/main.rs", "kernels.ptx", "other.ptx");
    assert_eq!(host.number("run"), 7001);
    kernels.set_number("7002");
    assert_eq!(host.number("run"), 7002);
}

#[test]
#[ignore = "needs rust-src"]
fn an_unknown_architecture_is_refused() {
    let error = builder(&Project::new("unknown", "")).architecture("sm_7").compile().unwrap_err();
    assert!(matches!(error, Error::UnknownArchitecture(name) if name == "sm_7"));
}

#[test]
fn misuse_is_an_error() {
    assert!(matches!(Builder::new().build(), Err(Error::NotInBuildScript(_))));
    let error = Builder::for_package("nowhere").compile().unwrap_err();
    assert!(matches!(error, Error::Io { path, .. } if path.starts_with("nowhere")));
}
