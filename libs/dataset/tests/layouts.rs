//! Recognising datasets as they are shipped, and as labs keep them.

use willis_dataset::{Dataset, Layout};
use willis_store::{Folder, Roots};

/// A folder of empty files and of these texts.
async fn folder_of(
    files: &[impl AsRef<str>],
    texts: &[(&str, &str)],
) -> (tempfile::TempDir, Folder) {
    let root = tempfile::tempdir().unwrap();
    let folder = Folder::open(root.path().to_str().unwrap()).unwrap();
    for (name, text) in files.iter().map(|name| (name.as_ref(), "")).chain(texts.iter().copied()) {
        folder.put_object(name, text.to_owned().into()).await.unwrap();
    }
    (root, folder)
}

async fn open(files: &[impl AsRef<str>], texts: &[(&str, &str)]) -> anyhow::Result<Dataset> {
    Dataset::open(&folder_of(files, texts).await.1.to_string(), &Default::default()).await
}

/// The dataset of a list in `lists/`, where `ROOT` stands for the folder above that.
async fn open_list(text: &str) -> anyhow::Result<Dataset> {
    let (_root, folder) = folder_of(&[""; 0], &[]).await;
    let text = text.replace("ROOT", &folder.to_string());
    folder.put_object("lists/cases.csv", text.into()).await.unwrap();
    Dataset::open(&folder.address("lists/cases.csv"), &Default::default()).await
}

/// Each case as `ID of SUBJECT: IMAGES MASK`, or its problem.
fn describe(dataset: &Dataset, channels: &[String]) -> Vec<String> {
    let of_case = |case| match dataset.files(case, channels) {
        Ok(files) => {
            let names = files.images.iter().map(|own| &*own.file).chain([&*files.mask]);
            format!("{} of {}: {}", case.id, case.subject, Vec::from_iter(names).join(" "))
        }
        Err(problem) => problem.message,
    };
    dataset.cases.iter().map(of_case).collect()
}

fn unlabelled(dataset: &Dataset) -> Vec<&str> {
    dataset.unlabelled.iter().map(|case| &*case.id).collect()
}

fn fill(patterns: &[&str], subject: &str, session: &str) -> Vec<String> {
    let (folder, case) = (format!("{subject}/{session}"), format!("{subject}_{session}"));
    patterns.iter().map(|pattern| pattern.replace("DIR", &folder).replace("CASE", &case)).collect()
}

#[tokio::test]
async fn every_release_of_isles() {
    let common = [
        "derivatives/DIR/CASE_msk.nii.gz",
        "derivatives/DIR/CASE_snp.png",
        "derivatives/DIR/._CASE_msk.nii.gz",
    ];
    for images in [
        ["DIR/dwi/CASE_dwi.nii.gz", "DIR/dwi/CASE_adc.nii.gz", "DIR/anat/CASE_FLAIR.nii.gz"],
        [
            "rawdata/DIR/dwi/CASE_dwi.nii.gz",
            "rawdata/DIR/dwi/CASE_adc.nii.gz",
            "rawdata/DIR/anat/CASE_FLAIR.nii.gz",
        ],
        [
            "a^b/rawdata/DIR/CASE_dwi.nii.gz",
            "a^b/rawdata/DIR/CASE_adc.nii",
            "a^b/rawdata/DIR/CASE_flair.nii.gz",
        ],
    ] {
        let files = ["ses-0001", "ses-0002"]
            .map(|session| fill(&[common, images].concat(), "sub-strokecase0001", session));
        let dataset = open(&files.concat(), &[]).await.unwrap();
        assert_eq!(
            (
                dataset.layout,
                dataset.hidden_files,
                dataset.sidecar_files,
                dataset.layout_problems().0
            ),
            (Layout::Isles, 2, 2, vec![])
        );
        let cases: Vec<_> = dataset
            .cases
            .iter()
            .map(|case| (&*case.id, &*case.subject, case.images.len()))
            .collect();
        let subject = "sub-strokecase0001";
        assert_eq!(
            cases,
            [
                ("sub-strokecase0001_ses-0001", subject, 3),
                ("sub-strokecase0001_ses-0002", subject, 3)
            ]
        );
    }
}

#[tokio::test]
async fn both_arrangements_of_atlas() {
    let image = "DIR/anat/CASE_space-MNI152NLin2009aSym_T1w.nii.gz";
    let mask = "DIR/anat/CASE_space-MNI152NLin2009aSym_label-L_desc-T1lesion_mask.nii.gz";
    for (train, test) in
        [("Training/R001", "Testing/R005"), ("train/derivatives/ATLAS", "test/derivatives/ATLAS")]
    {
        let files = [
            fill(
                &[&format!("{train}/{image}"), &format!("{train}/{mask}")],
                "sub-r001s001",
                "ses-1",
            ),
            fill(
                &[&format!("{test}/{image}"), "MNI152NLin2009aSym.nii.gz"],
                "sub-r005s016",
                "ses-1",
            ),
        ];
        let dataset = open(&files.concat(), &[]).await.unwrap();
        assert_eq!(
            (dataset.layout, unlabelled(&dataset), dataset.layout_problems().0),
            (Layout::Atlas, vec!["sub-r005s016_ses-1"], vec![])
        );
        assert_eq!(dataset.unused_volumes, ["MNI152NLin2009aSym.nii.gz"]);
        assert_eq!(
            dataset.cases.iter().map(|case| &case.id).collect::<Vec<_>>(),
            ["sub-r001s001_ses-1"]
        );
    }
}

#[tokio::test]
async fn a_scan_without_a_mask_is_listed_and_a_second_mask_is_a_problem_until_excluded() {
    let files = [
        fill(&["CASE_dwi.nii.gz", "CASE_msk.nii.gz"], "sub-1", "ses-1"),
        fill(&["CASE_dwi.nii.gz"], "sub-2", "ses-1"),
        fill(&["CASE_dwi.nii.gz", "CASE_msk.nii.gz", "old/CASE_msk.nii.gz"], "sub-3", "ses-1"),
    ];
    let mut dataset = open(&files.concat(), &[]).await.unwrap();
    assert_eq!((dataset.cases.len(), dataset.layout_problems().0.len()), (1, 1));
    assert_eq!(unlabelled(&dataset), ["sub-2_ses-1"]);
    assert!(dataset.exclude(&["sub-4".into()]).is_err());
    dataset.exclude(&["sub-2_ses-1".into(), "sub-3".into()]).unwrap();
    assert_eq!((dataset.cases.len(), dataset.layout_problems().0.len()), (1, 0));
}

#[tokio::test]
async fn a_decathlon_task_with_two_channels() {
    let description = "\u{feff}{\"modality\": {\"0\": \"T2\", \"1\": \"ADC\"},\r
        \"labels\": {\"0\": \"background\", \"10\": \"TZ\", \"2\": \"PZ\"}, \"test\": [\"./imagesTs/p_9.nii.gz\"],
        \"training\": [{\"image\": \"/imagesTr/p_2.nii\", \"label\": \"/labelsTr/p_2.nii\"},
                       {\"image\": \"./imagesTr/p_1.nii.gz\", \"label\": \"./labelsTr/p_1.nii.gz\"},
                       {\"image\": \"./imagesTr/p_3.nii.gz\", \"label\": \"./labelsTr/p_3.nii.gz\"}]}";
    let files = [
        "imagesTr/p_2.nii",
        "labelsTr/p_2.nii",
        "imagesTr/p_1.nii.gz",
        "labelsTr/p_1.nii.gz",
        "labelsTr/p_3.nii.gz",
    ];
    let dataset = open(&files, &[("dataset.json", description)]).await.unwrap();
    assert_eq!(
        (dataset.layout, dataset.labelling.values(), unlabelled(&dataset)),
        (Layout::Decathlon, vec![2, 10], vec!["p_9"])
    );
    assert_eq!(dataset.cases.iter().map(|case| &case.id).collect::<Vec<_>>(), ["p_1", "p_2"]);
    assert_eq!(dataset.cases[0].images["ADC"].frame, 1);
    let problems = dataset.layout_problems().0;
    assert!(problems.len() == 1 && problems[0].file.ends_with("imagesTr/p_3.nii.gz"));
}

#[tokio::test]
async fn both_editions_of_crossmoda() {
    for prefix in ["crossmoda", "crossmoda2021_ldn"] {
        let files = ["source/@_1_ceT1", "source/@_1_Label", "target/@_106_hrT2"];
        let files = files.map(|name| name.replace('@', prefix) + ".nii.gz");
        let dataset = open(&files, &[]).await.unwrap();
        assert_eq!((dataset.layout, dataset.labelling.values()), (Layout::Crossmoda, vec![1, 2]));
        assert_eq!(
            describe(&dataset, &dataset.default_channels),
            [format!("{prefix}_1 of {prefix}_1: {} {}", files[0], files[1])]
        );
        assert_eq!(unlabelled(&dataset), [format!("{prefix}_106")]);
    }
}

#[tokio::test]
async fn visits_that_came_from_bids_keep_their_subject_in_an_nnunet_dataset() {
    let description = r#"{"Channel_Names": {"0": "CT "}, "labels": {"background": 0, "a": 1},
        "numtraining": 3, "file_ending": ".nii"}"#;
    let files = ["sub-1_ses-1", "sub-1_ses-2", "other_2"]
        .map(|id| [format!("imagesTr/{id}_0000.nii"), format!("labelsTr/{id}.nii")]);
    let files = [files.as_flattened(), &["imagesTs/new_0000.nii".into()]].concat();
    let dataset = open(&files, &[("Dataset.json", description)]).await.unwrap();
    assert_eq!(dataset.channels, ["CT"]);
    assert!(dataset.cases.iter().map(|case| &case.subject).eq(["other_2", "sub-1", "sub-1"]));
    assert_eq!((unlabelled(&dataset), dataset.unused_volumes.len()), (vec!["new"], 0));
}

#[tokio::test]
async fn a_bids_mask_gets_the_images_of_its_own_run_and_space() {
    let files = [
        "sub-1_T1w",
        "sub-1_ce-gad_T1w",
        "sub-1_run-1_T2w",
        "sub-1_run-2_T2w",
        "sub-1_task-a_bold",
        "sub-1_task-b_bold",
        "d/sub-1_space-MNI_T1w",
        "d/sub-1_desc-brain_mask",
        "d/sub-1_run-1_T2w_lesion-manual",
        "d/sub-1_run-2_T2w_label-lesion_seg",
        "sourcedata/sub-1_T1w",
        "sub-2_T2w",
        "d/sub-2_desc-brain_mask",
    ];
    let dataset = open(&files.map(|name| format!("{name}.nii")), &[]).await.unwrap();
    assert_eq!((dataset.layout, &*dataset.labelling.labels[0].name), (Layout::Bids, "lesion"));
    assert_eq!(
        (&dataset.default_channels, unlabelled(&dataset)),
        (&vec!["t2w".into()], vec!["sub-2"])
    );
    assert_eq!(
        describe(&dataset, &["t2w", "t1w", "ce-gad_t1w"].map(String::from)),
        [
            "sub-1_run-1 of sub-1: sub-1_run-1_T2w.nii sub-1_T1w.nii sub-1_ce-gad_T1w.nii d/sub-1_run-1_T2w_lesion-manual.nii",
            "sub-1_run-2 of sub-1: sub-1_run-2_T2w.nii sub-1_T1w.nii sub-1_ce-gad_T1w.nii d/sub-1_run-2_T2w_label-lesion_seg.nii",
        ]
    );
    assert!(describe(&dataset, &["bold".into()])[0].contains("second bold file"));
    assert!(dataset.unused_volumes.contains(&"d/sub-1_desc-brain_mask.nii".into()));
}

#[tokio::test]
async fn bids_labels_come_from_the_table_above_the_masks_and_are_never_mixed() {
    let files =
        ["sub-1_T1w.hdr", "sub-1_T1w.img", "sub-2_T1w.img", "d/manual/sub-1_desc-hand_dseg.nii"];
    let tables = [
        ("d/manual/desc-hand_dseg.tsv", "index\tname\n0\tnone\n10\tcore\n4\trim\n"),
        ("d/manual/desc-other_dseg.tsv", "index\tname\n1\tother\n"),
        ("d/tool/dseg.tsv", "index\tname\n2\ttissue\n"),
    ];
    let dataset = open(&files, &tables).await.unwrap();
    assert_eq!(
        (dataset.labelling.values(), dataset.unused_volumes),
        (vec![4, 10], vec!["sub-2_T1w.img".into()])
    );

    let files = ["sub-1_T1w.nii", "sub-1_dseg.nii", "sub-2_T1w.nii", "sub-2_dseg.nii"];
    let with_second = async |second| {
        open(&files, &[("sub-1_dseg.tsv", "index\tname\n1\tcore\n"), ("sub-2_dseg.tsv", second)])
            .await
    };
    let both = with_second("index\tname\n1\tCore\n2\trim\n").await.unwrap();
    assert_eq!(both.labelling.values(), [1, 2]);
    let error = with_second("index\tname\n1\trim\n2\tcore\n").await.err().unwrap();
    assert!(error.to_string().contains("but sub-2_dseg.tsv calls it \"rim\""), "{error}");

    let mixed = ["sub-1_T1w", "sub-1_label-GM_mask", "sub-2_T1w", "sub-2_label-WM_mask"];
    let error = open(&mixed.map(|name| format!("{name}.nii")), &[]).await.err().unwrap();
    assert!(error.to_string().contains(r#"{"GM", "WM"}"#), "{error}");
}

#[tokio::test]
async fn a_list_names_files_anywhere_and_keeps_one_persons_visits_together() {
    let dataset = open_list(
        "\u{feff}Our cohort;;\r\n\r\nPatient ID;Image T1;Image FLAIR path;Mask;Centre;Image quality\r\n\
         Müller A;..\\a^1\\t1.nii.gz;ROOT/a^1/flair.img;../a^1/m.nii;North;good\r\n;;;\r\n\
         MÜLLER\u{a0}A;../a 2/t1.nii.gz;../a 2/flair.nii;./m.nii;north;poor\r\n\
         Roy;../b/new.nii.gz;;n/a;South\r\n",
    );
    let dataset = dataset.await.unwrap();
    assert_eq!(
        (dataset.layout, &dataset.channels),
        (Layout::List, &vec!["t1".into(), "flair".into()])
    );
    assert_eq!(
        describe(&dataset, &dataset.default_channels),
        [
            "a 2_t1 of Müller A: a 2/t1.nii.gz a 2/flair.nii lists/m.nii",
            "a^1_t1 of Müller A: a^1/t1.nii.gz a^1/flair.hdr a^1/m.nii"
        ]
    );
    assert_eq!(unlabelled(&dataset), ["new"]);
    assert_eq!(dataset.sites(None).await.unwrap(), [("Müller A".into(), "North".into())].into());
}

#[tokio::test]
async fn a_list_loses_no_channel_of_another_format_and_no_subject_that_folders_name() {
    let dataset = open_list("image_dwi,image_flair,mask\na.nii,a.nrrd,m.nii").await.unwrap();
    assert!(dataset.layout_problems().0[0].message.contains("a.nrrd"));

    let rows = ["sub-01/ses-1", "sub-02/ses-1", "sub-01/ses-2"]
        .map(|own| format!("\n{own}/t1.nii,{own}/m.nii"));
    let visits = open_list(&format!("image,mask{}", rows.concat())).await.unwrap();
    let mut subjects = Vec::from_iter(visits.cases.iter().map(|case| &*case.subject));
    subjects.sort();
    assert_eq!(subjects, ["sub-01", "sub-01", "sub-02"]);

    let other = open_list("id,subject,image,mask\na,sub-02_ses-9,a.nii,b.nii").await.unwrap();
    assert_eq!(visits.subject_shared_with(&other), Some("sub-02"));
}

#[tokio::test]
async fn a_lists_faults_are_named_with_their_lines() {
    let rows = "id,image,mask,subject\na,a.nii,am.nii,1\nb,b.nii,am.nii,2\nc,c.nii,cm.nii,\n\
                A,d.nii,dm.nii,4\n../e,e.nii,em.nii,5\nf,f.png,fm.nii,6\ng,,gm.nii,7";
    let mut dataset = open_list(rows).await.unwrap();
    let causes = [
        "am.nii, as line 2",
        "no subject",
        "case a, as line 2",
        "cannot name a file",
        "f.png",
        "no image",
    ];
    let problems = dataset.layout_problems().0;
    assert_eq!((dataset.cases.len(), problems.len()), (1, causes.len()));
    for ((line, cause), problem) in (3..).zip(causes).zip(problems) {
        assert!(problem.message.starts_with(&format!("line {line} ")), "{problem}");
        assert!(
            problem.file.ends_with("cases.csv") && problem.message.contains(cause),
            "{problem}"
        );
    }
    dataset.exclude(&["2", "c", "A", "5", "f", "g"].map(String::from)).unwrap();
    assert_eq!(dataset.layout_problems().0, []);

    for (text, cause) in [
        (
            "imgae,mask\na.nii,b.nii",
            "line 1: unknown column \"imgae\"; the nearest valid name is \"image\"",
        ),
        ("\nimage,mask,subjet\na.nii,b.nii,1", "line 2: unknown column \"subjet\""),
        ("image,mask,person\na.nii,b.nii,1", "[\"person\"]"),
        ("image,mask,label\na.nii,brain.nii,lesion.nii", "both \"mask\" and \"label\""),
        ("image,mask\na.nii,s3://bucket/b.nii", "one bucket"),
    ] {
        let error = format!("{:#}", open_list(text).await.err().unwrap());
        assert!(error.contains("cases.csv") && error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_list_cannot_lead_out_of_the_data_roots() {
    let lists = [
        ("data/in.csv", "image,mask\na.nii,b.nii"),
        ("data/out.csv", "image,mask\na.nii,../b.nii"),
    ];
    let (_root, folder) = folder_of(&[""; 0], &lists).await;
    let roots = Roots::new(&[folder.address("data")]).unwrap();
    assert!(Dataset::open(&folder.address(lists[0].0), &roots).await.is_ok());
    let error = Dataset::open(&folder.address(lists[1].0), &roots).await.err().unwrap();
    assert!(format!("{error:#}").contains("outside the data roots"), "{error:#}");
}

#[tokio::test]
async fn participants_give_sites_under_any_delimiter() {
    for (name, text) in [
        ("participants.tsv", "participant_id\tsite\nsub-1\tBern\n"),
        ("participants.tsv", "Sites\n\nAge;Participant ID;SITE\n60,5;SUB-1;Bern\n"),
        ("Participants.csv", "\"\",\"subject\",\"centre\"\n\"7\",1,\"Bern\"\n"),
    ] {
        let (_root, folder) =
            folder_of(&["sub-1_T2w.nii", "sub-1_mask.nii"], &[(name, text)]).await;
        let dataset = Dataset::open(&folder.to_string(), &Default::default()).await.unwrap();
        assert_eq!(dataset.sites(None).await.unwrap(), [("sub-1".into(), "Bern".into())].into());
    }
}
