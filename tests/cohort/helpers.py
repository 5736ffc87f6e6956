"""Helpers for the tests of the cohort readers."""

import pydicom

COLLECTION_HEADER = "Image Data ID,Subject,Group,Sex,Age,Visit,Modality,Description,Type,Acq Date,Format,Downloaded"


def summarise_visits(cohort):
    return [(visit.subject, round(visit.age, 2), visit.diagnosis) for visit in cohort.visits]


def get_exclusion_reason(cohort, source):
    (matching_reason,) = [exclusion.reason for exclusion in cohort.exclusions if exclusion.source.endswith(str(source))]
    return matching_reason


def write_dicom_header(path, **attributes):
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.MRImageStorage
    header.SOPInstanceUID = pydicom.uid.generate_uid()
    header.update(attributes)
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, implicit_vr=True, enforce_file_format=True)
